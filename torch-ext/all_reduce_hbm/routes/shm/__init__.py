"""The route for CPU ranks on one Linux host: the native engine, on a shared segment."""
