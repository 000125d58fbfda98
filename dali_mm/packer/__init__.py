"""Building blocks that formats share: picture sizes, token indexes, labels and RoPE positions."""
