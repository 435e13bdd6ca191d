"""The supervisor: it starts the actors, watches them and stops them. It never sees a request."""
