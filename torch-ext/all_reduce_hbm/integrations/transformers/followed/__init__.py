"""`from_pretrained(processes=N)`: a model in the caller whose forward runs in the followers."""
