"""What we change on a user's objects, and the way back."""
