"""The library's functions, and the one path from options to a report that the command and the Action share."""
