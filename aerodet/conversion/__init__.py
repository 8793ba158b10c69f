"""Writing labels and pre-labels as a data set for another tool. One module writes each format."""
