"""The drivers that turn samples into models."""
