"""Moving files to and from a cluster over SFTP."""
