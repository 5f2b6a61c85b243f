"""Schema 1 of the JSON report: `write` makes it from a report, and `read` makes a report from it."""
