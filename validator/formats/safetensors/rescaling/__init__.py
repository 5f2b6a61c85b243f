"""SmoothQuant and AWQ move a factor for each channel from one layer into the next. Here it is found and undone."""
