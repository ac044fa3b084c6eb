"""Plain data that every other package shares."""
