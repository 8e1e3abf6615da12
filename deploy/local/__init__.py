"""Local mode: a private Ray on this machine, with the application running on it."""
