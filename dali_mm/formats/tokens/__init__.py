"""``format: tokens``"""
