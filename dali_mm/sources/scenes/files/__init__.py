"""Reads the files of poses, cameras and frame lists that the layouts share."""
