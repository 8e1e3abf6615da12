"""A cluster from Python: started by a script, or called by handle within Ray Serve."""
