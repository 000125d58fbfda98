"""``format: nanovlm``"""
