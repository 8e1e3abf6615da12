"""What is particular to HTTP: keys, headers, disconnects, and the GET routes."""
