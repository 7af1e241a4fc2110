apiVersion: v2
name: steadytune
description: A Kubernetes operator for language-model fine-tuning that survives failures
type: application
version: 0.1.0
appVersion: "0.1.0"
# The CRD's validation rules are generally available from 1.29.
kubeVersion: ">=1.29.0-0"
