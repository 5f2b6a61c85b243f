"""The scripts that run in child processes. They are loaded by path, so none imports from this project.

`server` speaks the protocol, and hands each request to one backend. A backend imports its library only when it is
made, since the parent imports the module too, for its path.
"""
