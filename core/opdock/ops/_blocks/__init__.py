"""What the transformer blocks share."""
