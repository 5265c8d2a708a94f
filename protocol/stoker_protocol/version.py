"""The number of this release, for the three packages and for the build."""

RELEASE = "0.2.0"
