"""The models of a deployment: when each runs, and with how much memory."""
