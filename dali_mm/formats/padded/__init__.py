"""``format: padded``"""
