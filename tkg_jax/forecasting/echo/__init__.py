"""Echo: a copy mode that learns from when, how often and through which relations two entities met."""
