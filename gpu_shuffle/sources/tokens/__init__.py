"""What `Windows` and `Packs` share: tokenizing a source once, keeping its tokens, and rows made of them."""
