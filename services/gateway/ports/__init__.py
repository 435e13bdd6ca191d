"""How several gateways share the HTTP and gRPC ports."""
