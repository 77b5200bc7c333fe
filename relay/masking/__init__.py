"""What never reaches the store or an export."""
