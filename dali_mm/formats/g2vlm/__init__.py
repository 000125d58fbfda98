"""``format: g2vlm``"""
