"""Task sets: named axes, grids and point sets of contexts, their scaling and their neighbours."""
