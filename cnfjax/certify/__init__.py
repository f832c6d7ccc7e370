"""Evidence about a function: audits of its convexity, and witnesses of its slopes."""
