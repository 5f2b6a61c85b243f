"""Every rule, declared once, in a module for each topic. `catalogue` lists them all."""
