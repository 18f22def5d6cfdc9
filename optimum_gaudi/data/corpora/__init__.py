"""From folders and manifests to utterances."""
