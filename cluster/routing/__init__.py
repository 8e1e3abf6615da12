"""Which target serves a request."""
