"""What every policy that writes its actions as tokens shares, and `TokenPolicy` for those from elsewhere."""
