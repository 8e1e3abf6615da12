"""The Ray Serve application, and what its replicas do as they start and stop."""
