"""What Find measured, on disk."""
