"""The gateway: HTTP in, the one request message out. Each dialect is a module of its own."""
