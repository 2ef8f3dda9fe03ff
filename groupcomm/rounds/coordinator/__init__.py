"""The task that runs the rounds: it sends requests and collects the replies."""
