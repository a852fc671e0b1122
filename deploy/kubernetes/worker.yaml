apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop-worker
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: shop-worker }
  template:
    metadata:
      labels: { app: shop-worker }
    spec:
      # Longer than any tool's or handler's timeout, or calls in flight become unknown.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: shop:1
          args: [worker, "shop:app", --monitor, "0.0.0.0:9471"]
          env:
            - name: ONCEWARD_DATABASE_URL
              valueFrom: { secretKeyRef: { name: shop-ledger, key: database-url } }
            # Another database, since a pod forgets its disk.
            - name: ONCEWARD_WITNESS
              valueFrom: { secretKeyRef: { name: shop-ledger, key: witness-url } }
            - name: ONCEWARD_KEY_FILE
              value: /run/secrets/key/keys.json
          ports:
            - { name: monitor, containerPort: 9471 }
          startupProbe:
            httpGet: { path: /healthz, port: monitor }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: monitor }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: monitor }
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            # With no subPath, or a rotated key would never arrive.
            - { name: key, mountPath: /run/secrets/key, readOnly: true }
            - { name: home, mountPath: /var/lib/onceward }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: key, secret: { secretName: shop-key, defaultMode: 288 } } # 0440
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shop-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: shop-worker }
