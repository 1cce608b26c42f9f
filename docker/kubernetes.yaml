# The service account of a Spark driver, which starts and removes its executors' pods.
#   kubectl apply --namespace NAMESPACE --filename docker/kubernetes.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: psmesh}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: psmesh}
rules:
  - apiGroups: [""]
    resources: [pods, configmaps, services, persistentvolumeclaims]
    verbs: [create, get, list, watch, patch, update, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: psmesh}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: psmesh}
subjects:
  - {kind: ServiceAccount, name: psmesh}
