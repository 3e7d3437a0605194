"""Making the features of a request, by the code that makes those of training."""
