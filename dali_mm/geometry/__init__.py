"""Cameras, view maps and poses, in one convention.

OpenCV axes (x right, y down, z forward), pixel centres at integers, camera-to-world poses, z-depth in
metres and 0 for no depth.
"""
