"""`octavo bench`: fixed workloads through the real actors."""
