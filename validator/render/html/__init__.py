"""The HTML report: one file that loads nothing. `page` fills the template; the other modules lay out figures."""
