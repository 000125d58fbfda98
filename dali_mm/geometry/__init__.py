"""Cameras, view maps and poses, which all follow one convention.

Axes are OpenCV's (x right, y down, z forward), and pixel centres lie at integer coordinates. Poses are
camera-to-world. Depth is the z coordinate in metres, and 0 means that a pixel has no depth.
"""
