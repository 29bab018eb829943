apiVersion: v2
name: lightship
description: The control plane of Lightship, which keeps training running while machines fail
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
