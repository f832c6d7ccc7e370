"""How `fit` trains networks and chooses among them."""
