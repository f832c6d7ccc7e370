"""The one place that checks, merges, centres and scales what users pass."""
