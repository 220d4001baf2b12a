"""Results in NetCDF files that hold data only, so that opening one runs no code."""
