"""What the end-to-end tests share: a running daemon, and transformers as the oracle."""
