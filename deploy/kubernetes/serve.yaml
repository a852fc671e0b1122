# The console and the HTTP API. A console's session lives in one pod, so there is one.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop-serve
spec:
  replicas: 1
  selector:
    matchLabels: { app: shop-serve }
  template:
    metadata:
      labels: { app: shop-serve }
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: serve
          image: shop:1
          args: [serve, --host, 0.0.0.0, --port, "8471", --monitor, "0.0.0.0:9471",
                 --tls-cert, /run/secrets/tls/tls.crt, --tls-key, /run/secrets/tls/tls.key]
          env:
            - name: ONCEWARD_DATABASE_URL
              valueFrom: { secretKeyRef: { name: shop-ledger, key: database-url } }
            # Another database, since a pod forgets its disk.
            - name: ONCEWARD_WITNESS
              valueFrom: { secretKeyRef: { name: shop-ledger, key: witness-url } }
            - name: ONCEWARD_KEY_FILE
              value: /run/secrets/key/keys.json
            - name: ONCEWARD_OPERATOR_FILE
              value: /run/secrets/operators/operators.json
          ports:
            - { name: https, containerPort: 8471 }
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
            - { name: tls, mountPath: /run/secrets/tls, readOnly: true }
            - { name: operators, mountPath: /run/secrets/operators, readOnly: true }
      volumes:
        - { name: key, secret: { secretName: shop-key, defaultMode: 288 } } # 0440
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: tls, secret: { secretName: shop-tls, defaultMode: 288 } }
        - { name: operators, secret: { secretName: shop-operators, defaultMode: 288 } }
---
apiVersion: v1
kind: Service
metadata:
  name: shop-serve
spec:
  selector: { app: shop-serve }
  sessionAffinity: ClientIP # a remote app's session is on one server
  ports:
    - { name: https, port: 443, targetPort: https }
