apiVersion: v2
name: stoker
description: A pool of warm Stoker workers that trainers find by themselves
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
keywords: [data-loader, machine-learning, gpu]
