"""One module for each command that reports on a model, and the page that draws them."""
