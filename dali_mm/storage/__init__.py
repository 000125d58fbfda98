"""Reads and writes bytes on local disks and in object stores."""
