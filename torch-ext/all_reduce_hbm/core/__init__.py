"""What lies between a public call and a route: groups, checks, binding and tracing."""
