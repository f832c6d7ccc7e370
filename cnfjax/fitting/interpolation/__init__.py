"""From exact samples to a maximum of planes through them, which three drivers need."""
