"""The actors that face users, and the command line. None of them loads torch."""
